"""How much work a command does, and what that takes of this machine in memory and time."""
