"""Using a trained policy: evaluating it, exporting it, or wrapping a function as one."""
