"""Certificates as people make them by hand."""

import subprocess


def openssl_authority(folder):
    """A plain `openssl req -x509`, a certificate from it for 127.0.0.1, and that one's key."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    (folder / "names.cnf").write_text("subjectAltName=IP:127.0.0.1\n")
    for command in (
        f"req -x509 {new_key} -subj /CN=authority -keyout ca-key.pem -out ca.pem",
        f"req {new_key} -subj /CN=server -keyout key.pem -out request.pem",
        "x509 -req -in request.pem -CA ca.pem -CAkey ca-key.pem -set_serial 1 "
        "-extfile names.cnf -out cert.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
