"""The work behind each command, and the parts that the commands share.

Imports point down this list, which import-linter checks: `batch` and `explain`; the other tools,
which never import each other; `user_code`; `measure`; `verify`; `process`; `support`.
"""
