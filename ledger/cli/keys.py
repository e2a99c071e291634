"""`ledger key`: the user's signing key, and the keys that they trust."""

from dataclasses import asdict
from pathlib import Path

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.console import print_result
from ledger.utils.text import format_table

key = console.create_group("Make, export, trust, rotate and revoke keys.")

encrypt = click.option("--encrypt", is_flag=True, help="Ask for a password, or take LEDGER_KEY_PASSWORD.")


@key.command
@encrypt
@console.json_option
def make(encrypt: bool, as_json: bool) -> None:
    """Make your signing key. The first record would make one too."""
    key = ledger.Keyring().make(encrypt=encrypt)
    print_result(as_json, {"key": key}, f"Made key {key[:16]}")


@key.command
@console.json_option
def show(as_json: bool) -> None:
    """List your keys, and those that you trust or have revoked."""
    keyring = ledger.Keyring()
    keys = keyring.keys()
    rows = format_table((key.id, key.standing, key.name or "") for key in keys) or ["No keys yet."]
    print_result(
        as_json, {"home": str(keyring.home), "keys": [asdict(key) for key in keys]}, [f"In {keyring.home}", *rows]
    )


@key.command
@options.output_file_option
@console.json_option
def export(out: Path | None, as_json: bool) -> None:
    """Print your public keys for others to trust: the one that signs, then any that it replaced."""
    pem = ledger.Keyring().export()
    if out is not None:
        out.write_text(pem)
    print_result(as_json, {"pem": pem}, f"Wrote {out}" if out else pem.splitlines())


@key.command
@click.argument("file", metavar="PUB_OR_FINGERPRINT")
@click.option("--name", help="A name that `verify` shows and `revoke` accepts.")
@console.json_option
def trust(file: str, name: str | None, as_json: bool) -> None:
    """Accept records that someone else's key signed. Confirm a fingerprint outside the model directory first."""
    keys = ledger.Keyring().trust(file, name)
    print_result(as_json, {"keys": keys}, [f"Trusting key {key[:16]}" for key in keys])


@key.command
@encrypt
@console.json_option
def rotate(encrypt: bool, as_json: bool) -> None:
    """Sign with a new key from now on. Earlier records still verify."""
    key = ledger.Keyring().rotate(encrypt=encrypt)
    print_result(as_json, {"key": key}, f"Signing with key {key[:16]} from now on")


@key.command
@click.argument("key", metavar="PUB_ID_OR_NAME")
@console.json_option
def revoke(key: str, as_json: bool) -> None:
    """Stop accepting any record that a key signed."""
    keys = ledger.Keyring().revoke(key)
    print_result(as_json, {"keys": keys}, [f"Revoked key {key[:16]}" for key in keys])
