"""Why an agent prefers an action, and whether its reasons come true."""
