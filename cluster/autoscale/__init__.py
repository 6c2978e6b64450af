"""`kvrelay serve --autoscale`: changes the workers' roles and number to suit the load.

router/sizing/ makes the decisions. Start at `autoscaler.py` here, which carries them out.
"""
