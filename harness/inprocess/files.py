"""Looking at and harming files."""

import hashlib


def fingerprint(folder):
    """Differs if any name or byte under the folder does."""
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def flip(path, position):
    overwrite(path, position, bytes([path.read_bytes()[position] ^ 0x41]))
