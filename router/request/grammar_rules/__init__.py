"""The parts from which request/grammars.py puts a grammar together. Start at `lark_rules.py`."""
