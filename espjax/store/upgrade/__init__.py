"""The one entrance for folders of formats 1 and 3. Nothing else knows how they differ from today's.

`plans` converts plan.json, `waves` reads the files of format 1, and `arrays` finds stored arrays
under their former names. Reading a folder never changes it.
"""
