"""The JSON API, one file for each subject. Read endpoints.py first.

The docstrings of the endpoints and their structs are published in /api/openapi.json.
"""
