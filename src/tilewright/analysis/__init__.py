"""Questions about a program. Each is answered here once, and nothing here changes one."""
