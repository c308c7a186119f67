"""Sign a bundle with an elliptic-curve key, and check that signature. No network is used."""

import os
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError, first_line, require
from edgeproof.steps.gates import Check
from edgeproof.storage.files import atomic_path, existing_file

PASSWORD = "EDGEPROOF_KEY_PASSWORD"
_MAKE_ONE = "`openssl ecparam -name prime256v1 -genkey -noout -out key.pem` makes one"
_MAX_SIGNATURE_BYTES = 16 << 20


def signature_of(folder: Path) -> Path:
    """Beside the folder, whose own format has no place for it."""
    folder = Path(os.path.abspath(folder))
    return folder.with_name(f"{folder.name}.sig")


def open_signer(key: Path) -> Any:
    class Offline(require("model_signing.signing", "sign").Config):  # type: ignore[misc]
        def use_sigstore_signer(self) -> None:
            """model-signing 1.0 starts every config with this, which asks Sigstore's servers."""

    existing_file(key, f"Give a private key: {_MAKE_ONE}.")
    password = os.fsencode(os.environ.get(PASSWORD, ""))
    try:
        return Offline().use_elliptic_key_signer(private_key=key, password=password or None)
    except Exception as error:  # cryptography raises several kinds
        raise StepError(
            f"{key} is no usable elliptic-curve private key ({first_line(error, 100)}). "
            f"{_MAKE_ONE}; for an encrypted one, set {PASSWORD}."
        ) from error


def sign(signer: Any, folder: Path) -> Path:
    with atomic_path(path := signature_of(folder)) as partial:
        signer.sign(folder.resolve(), partial)
    return path


def signature_check(folder: Path, key: Path) -> Check:
    config, path = require("model_signing.verifying", "sign").Config(), signature_of(folder)
    existing_file(key, "Give the sender's public key.")
    try:
        config.use_elliptic_key_verifier(public_key=key)
    except Exception as error:
        raise StepError(
            f"{key} is no elliptic-curve public key ({first_line(error, 100)}). "
            "`openssl ec -in key.pem -pubout` gives that of a private one."
        ) from error
    # By default the signature would name files to leave out, and git's would always be.
    whole = require("model_signing.hashing", "sign").Config()
    config.set_hashing_config(whole.set_ignored_paths(paths=(), ignore_git_paths=False))
    problem = ""
    if not path.is_file() or path.stat().st_size > _MAX_SIGNATURE_BYTES:
        problem = f"there is no signature {path.name} beside the bundle"
    else:
        try:
            config.verify(folder.resolve(), path)
        except Exception as error:  # whatever is wrong with it, it proves nothing
            problem = (
                f"{path.name} is not this key's signature of these files: {first_line(error, 200)}"
            )
    return Check("signature_holds", not problem, "==", True, problem)
