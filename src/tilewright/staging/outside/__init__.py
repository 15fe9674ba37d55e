"""The mirrors of each kind of object that a function can reach outside itself; see `staging/border.py`."""
