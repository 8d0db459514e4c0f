"""Judge a user's `solve`: is it right, and on a GPU, how fast is it?"""
