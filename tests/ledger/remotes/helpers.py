"""Two users who trust each other and share a remote, and edits to a remote's files."""

import json
import os
from contextlib import contextmanager
from unittest import mock

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import switch_user


class Team:
    """Alice is the test's default user, and has pushed `ours`. Bob has cloned it as `theirs`."""

    def __init__(self, directory, repository, url):
        self.ours, self.url, self._home = repository, url, directory / "bob-home"
        self.our_key = repository.head.key
        repository.push(url)
        with self.switch_to_bob():
            self.their_key = ledger.Keyring().make()
            ledger.Keyring().trust(self.our_key)
            self.theirs = ledger.clone(url, directory / "theirs")
        ledger.Keyring().trust(self.their_key)

    @contextmanager
    def switch_to_bob(self):
        with switch_user(self._home), mock.patch.dict(os.environ, LEDGER_AUTHOR="bob"):
            yield

    @contextmanager
    def push_as_bob(self, **options):
        """Yield Bob's up-to-date ledger, and push what the block commits."""
        with self.switch_to_bob():
            self.theirs.pull(self.url)
            yield self.theirs
            self.theirs.push(self.url, **options)

    def assert_converges(self):
        """Alice's history is valid, and Bob gets the same one through the remote."""
        self.ours.verify(deep=True).require()
        self.ours.push(self.url, facts=True)
        with self.switch_to_bob():
            self.theirs.pull(self.url, facts=True)
            self.theirs.verify(deep=True).require()
            assert take_snapshot(self.theirs) == take_snapshot(self.ours)


def take_snapshot(repository):
    return hash_files(repository.folder), [record.digest for record in repository.log()]


def list_manifests(remote):
    return sorted((remote / "manifests").glob("*.json"))


@contextmanager
def edit_manifest(remote, index=-1):
    path = list_manifests(remote)[index]
    manifest = json.loads(path.read_bytes())
    yield manifest
    path.write_text(json.dumps(manifest))


def replace_object(remote, digest, chunks, base=None):
    """Make the newest manifest serve `chunks` as the encoding of `digest`, before any other copy in it."""
    data = b"".join(chunks)
    name = ledger.compute_sha256(data)
    (remote / "chunks" / name).write_bytes(data)
    with edit_manifest(remote) as manifest:
        manifest["packs"].insert(0, {"chunks": [[name, len(data)]], "objects": [[digest, len(data), base]]})


def attach_text(repository, text):
    with repository.change("private") as change:
        change.attach("facts", text)
    return change.record
