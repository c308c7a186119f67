import os
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from flows.bundle import signatures
from support.networks import network, network_reference
from support.steps import last_line, read_report, run_make, run_script

FOLDER = Path("results/net/bundle")
MADE = "GRAPH=net.onnx", "REFERENCE=reference.npz"


def keys(name, password=None):
    key = ec.generate_private_key(ec.SECP256R1())
    lock = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    Path(f"{name}.pem").write_bytes(
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock)
    )
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    Path(f"{name}.pub").write_bytes(public)


@pytest.mark.slow
def test_only_the_signed_files_hold_under_the_public_key_and_no_socket_is_opened():
    network("net.onnx"), network_reference("reference.npz"), keys("ours", b"word"), keys("other")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys\nsys.addaudithook(lambda event, _: event in "
        "('socket.connect', 'socket.getaddrinfo') and os._exit(9))"
    )
    env = {"PYTHONPATH": os.path.abspath("site"), signatures.PASSWORD: "word"}
    assert run_make("bundle", *MADE, "SIGN_KEY=ours.pem", env=env).returncode == 0
    assert run_make("verify", MADE[0], "PUBLIC_KEY=ours.pub", env=env).returncode == 0
    theirs = [sys.executable, "-m", "model_signing", "verify", "key", FOLDER]
    theirs += ["--signature", f"{FOLDER}.sig", "--public_key", "ours.pub"]
    assert subprocess.run(theirs).returncode == 0
    assert not signatures.signature_check(FOLDER, Path("other.pub")).passed

    report, manifest = FOLDER / "validation_report.json", read_report(FOLDER / "manifest.json")
    strict_json.write(report, {**read_report(report), "os": "another"})
    manifest["files"][report.name] = sha256_file(report)
    strict_json.write(FOLDER / "manifest.json", manifest)
    unsigned = run_script("verify_bundle.py", FOLDER)
    assert unsigned.returncode == 0 and "signature was not checked" in unsigned.stderr
    assert run_script("verify_bundle.py", FOLDER, "--public-key=ours.pub").returncode == 1

    for content in ("", "{}", "[1]"):
        Path(f"{FOLDER}.sig").write_text(content)
        assert not signatures.signature_check(FOLDER, Path("ours.pub")).passed
    Path(f"{FOLDER}.sig").unlink()
    assert "no signature" in signatures.signature_check(FOLDER, Path("ours.pub")).detail


def test_a_wrong_key_is_refused_before_anything_is_written():
    keys("ours")
    Path("r.json").write_text("{}")
    words = (
        "--graph=g.onnx",
        "--validation-report=r.json",
        "--output-dir=out",
        "--sign-key=ours.pub",
    )
    result = run_script("bundle_head.py", *words)
    assert result.returncode == 2 and "no usable elliptic-curve private key" in last_line(result)
