"""Settings, errors and facts about the model and the machine, shared by every program."""
