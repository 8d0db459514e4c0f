"""opkiln"""
