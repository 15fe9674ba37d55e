"""What `tilewright check` looks for in PyPTO programs. `_rules.py` names the findings."""
