"""PTX instructions on random operands, for instruction_agreement.py to run in two places."""
