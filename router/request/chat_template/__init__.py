"""What a model's chat template supports (`probe.py`), and a history fitted to it (`history.py`)."""
