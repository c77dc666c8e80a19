"""Data sources as blocks of rows, with their reductions and their validation.

Code outside this package queries a source's capabilities, and never its class.
"""
