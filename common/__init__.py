"""Code that several of kvrelay's top-level folders use. It imports none of them, nor torch.

- `config/`: every setting, and its flag and config file key. Start at `config/settings.py`.
- `model/`: a model's files and its `config.json`.
- `net/`: addresses, and what our HTTP and gRPC servers share.
- `security/`: the cluster secret, and the keys and certificates derived from it.
- `errors.py`: the errors that users see. `faults.py`: the points at which drills inject faults.
"""
