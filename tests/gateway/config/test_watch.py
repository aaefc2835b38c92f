"""Reloading: only what has changed is parsed, and the result is that of a full load."""

import errno
import itertools
import os
import random
import shutil
import signal

import psutil
import pytest

from cachewall.config import policy_files, scanner
from cachewall.config.load import load_config
from cachewall.config.problems import ConfigError, OwnTroubleError
from cachewall.config.scanner import FOLDER, FileScanner
from cachewall.config.validation import policy_conflicts
from cachewall.config.watch import Watcher
from cachewall.tenants.keys import hash_key
from cachewall.tenants.snapshot import ConfigSnapshot
from tests.support.deployment import Deployment, key_of

OWN_KEY = {"pool": {"api_key": {"file": "../own.key"}}}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(scanner, "SETTLE_S", 0)


@pytest.fixture
def watch(monkeypatch):
    """Make a watcher that looks at the files itself. It must leave SIGALRM to pytest."""
    monkeypatch.setattr("cachewall.config.watch.FileScanner", lambda known, **_: FileScanner(known))
    return lambda deployment: Watcher(load_config(deployment.path), in_child=False)


@pytest.fixture
def deployment(tmp_path):
    (tmp_path / "own.key").write_text("first")
    tenants = {"a": {"profile": "team", "limits": {"concurrency": 3}}, "b": {"credentials": OWN_KEY}, "c": {}}
    return Deployment(tmp_path, "http://127.0.0.1:9/v1", tenants=tenants, settings={"profiles": {"team": {}}})


@pytest.fixture
def parsed(monkeypatch):
    """The names of the policy files that are parsed."""
    names = []
    parse = policy_files.parse_document

    def recording(path, *rest):
        names.append(path.name)
        return parse(path, *rest)

    monkeypatch.setattr(policy_files, "parse_document", recording)
    return names


def test_only_the_policies_that_changed_are_parsed(deployment, watch, parsed):
    watcher = watch(deployment)

    def parsed_by_a_poll():
        parsed.clear()
        watcher.poll()
        assert watcher.config == load_config(deployment.path)
        return parsed[:-3]  # The full load parsed the last three.

    assert parsed_by_a_poll() == []
    deployment.write_policy("c", api_keys=[])
    assert parsed_by_a_poll() == ["c.yaml"]
    (deployment.folder / "own.key").write_text("second")
    assert parsed_by_a_poll() == ["b.yaml"]
    for path in deployment.folder.glob("policies/*"):  # new inodes, with the same bytes
        path.with_suffix(".new").write_bytes(path.read_bytes())
        path.with_suffix(".new").replace(path)
    assert parsed_by_a_poll() == []
    deployment.write_settings(profiles={"team": {"limits": {"concurrency": 9, "tokens_per_day": 5}}})
    assert parsed_by_a_poll() == []
    limits = watcher.config.policies["a"].limits
    assert (limits.concurrency, limits.tokens_per_day) == (3, 5)


def test_a_file_whose_metadata_is_unchanged_is_read_only_by_force(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("a")
    reads = []
    read = scanner.read_content
    monkeypatch.setattr(scanner, "read_content", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(scanner, "_changed_in_this_clock_tick", lambda _: False)
    files = FileScanner({})
    folder = (str(tmp_path), FOLDER)
    files.read(folder)
    assert (files.scan([folder], force=False), len(reads)) == ({}, 1)
    assert (files.scan([folder], force=True), len(reads)) == ({}, 2)


def test_a_policy_in_another_folder_has_its_own_secret_files(deployment, watch):
    watcher = watch(deployment)
    shutil.copytree(deployment.folder / "policies", deployment.folder / "next/policies")
    (deployment.folder / "next/own.key").write_text("next")
    deployment.write_settings(policies="next/policies")
    watcher.poll()
    assert watcher.config.policies["b"].credentials["pool"].api_key.value == "next"


def change_something(rng, deployment):
    """Make one random edit, which may well break the configuration or mend it."""
    folder = deployment.folder
    tenant = rng.choice("abcd")
    shared = {
        "timing": ["auto", "auto", "always", "off"],
        "models": [["chat"], None, ["chat"], ["extra"]],
        "limits": [{"concurrency": 1}, {"concurrency": None}, {"tokens_per_day": 7}, {}],
        "cache": [{"scope": "user"}, {"signals": "show"}, {"scope": "group", "group": "g"}],
        "redact": [{"detect": []}, {"action": "refuse"}],
    }
    own = {
        "profile": ["team", "team", "strict", "sub"],
        "credentials": [OWN_KEY, {"pool": {"urls": "http://127.0.0.1:8/v1", "dedicated": True}}],
        "api_keys": [[], [], [hash_key("one for all")]],
    }

    def some_of(choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.25}

    match rng.randrange(12):
        case 0:
            (folder / f"policies/{tenant}.yaml").unlink(missing_ok=True)
        case 1:
            (folder / "own.key").write_text(rng.choice(["first", "other", "third", ""]))
        case 2 | 3:
            profiles = {"team": some_of(shared), "sub": {"profile": "team", **some_of(shared)}}
            deployment.write_settings(profiles=dict(itertools.islice(profiles.items(), rng.choice([1, 2, 2, 2]))))
        case 4:
            names = rng.choice([["chat"], ["chat", "extra"], ["chat", "extra"]])
            deployment.write_settings(models={name: {"upstream": "pool", "name": rng.choice("xy")} for name in names})
        case 5:
            (folder / f"policies/{tenant}.yaml").write_text(rng.choice(["", "tenant: [", "tenant: a"]))
        case 6:
            stray = folder / "policies/notes.txt"
            stray.unlink() if stray.exists() else stray.touch()
        case _:
            deployment.write_policy(tenant, **some_of(shared), **some_of(own))


@pytest.mark.parametrize("seed", range(4))
def test_a_reload_equals_a_full_load_after_any_edits(deployment, watch, seed):
    rng = random.Random(seed)
    watcher = watch(deployment)
    snapshot = ConfigSnapshot(watcher.config)
    outcomes = []
    for _ in range(80):
        for _ in range(rng.randint(1, 2)):
            change_something(rng, deployment)
        last_good = watcher.config
        watcher.poll()
        try:
            expected = load_config(deployment.path)
        except ConfigError as error:
            assert watcher.problems
            files = list(watcher.config.sources.policy_files.values())
            assert list(policy_conflicts(files, watcher.config.settings)) == []
            still_there = {
                name for name in last_good.sources.policy_files if (deployment.folder / "policies" / name).exists()
            }
            assert still_there <= watcher.config.sources.policy_files.keys()
            outcomes.append("broken")
            for problem in error.problems:  # Mend most, or it would hardly ever be valid.
                if "policies/" in problem.file and rng.random() < 0.7:
                    deployment.write_policy(problem.file[-6])
        else:
            assert (watcher.problems, watcher.config) == ([], expected)
            previous, snapshot = snapshot, ConfigSnapshot(watcher.config)
            snapshot.prepare(previous)
            assert snapshot.all_routes == ConfigSnapshot(expected).all_routes
            outcomes.append("valid")
    assert min(outcomes.count("broken"), outcomes.count("valid")) >= 10


def _break_settings(deployment):
    deployment.path.write_text("models: [")


BREAKS = {
    "not YAML": (lambda each: (each.folder / "policies/a.yaml").write_text("tenant: ["), "a"),
    "empty": (lambda each: (each.folder / "policies/a.yaml").write_text(""), "a"),
    "an unknown model": (lambda each: each.write_policy("a", models=["none"]), "a"),
    "another's name": (lambda each: (each.folder / "policies/a.yaml").write_text("tenant: b"), "b"),
    "another's key": (lambda each: each.write_policy("a", api_keys=[hash_key(key_of("b"))]), "b"),
    "a lost secret file": (lambda each: (each.folder / "own.key").unlink(), "b"),
    "a new file": (lambda each: each.write_policy("d", timing="sometimes"), None),
    "cachewall.yaml": (_break_settings, None),
    "a profile that is still in use": (lambda each: each.write_settings(profiles={}), "a"),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_file_keeps_its_last_good_version_and_holds_up_no_revocation(deployment, watch, fault):
    watcher = watch(deployment)
    before = watcher.config
    cause, named_tenant = BREAKS[fault]
    cause(deployment)
    deployment.write_policy("c", api_keys=[])
    deployment.write_policy("e")
    for _ in range(2):
        watcher.poll(force=True)
        policies = watcher.config.policies
        assert (policies["c"].api_keys, sorted(policies)) == ((), ["a", "b", "c", "e"])
        assert [policies[tenant] for tenant in "ab"] == [before.policies[tenant] for tenant in "ab"]
        assert watcher.config.settings == before.settings
        assert {each.tenant for each in watcher.config.problems} == {named_tenant}
    (deployment.folder / "policies/a.yaml").unlink()
    watcher.poll()
    assert "a" not in watcher.config.policies


def between_looks(monkeypatch, action):
    """Run `action` in place of each wait for the files to come to rest."""
    look_again = FileScanner._look_again
    monkeypatch.setattr(FileScanner, "_look_again", lambda *arguments: (action(), look_again(*arguments))[1])


@pytest.mark.parametrize("restless", ["a", "c"], ids=["another file", "the same file"])
def test_a_key_is_revoked_while_a_file_keeps_changing(deployment, watch, monkeypatch, restless):
    watcher = watch(deployment)
    numbers = itertools.count(1)
    between_looks(
        monkeypatch, lambda: deployment.write_policy(restless, api_keys=[], limits={"concurrency": next(numbers)})
    )
    deployment.write_policy("c", api_keys=[])
    watcher.poll()
    assert watcher.config.policies["c"].api_keys == ()


def test_a_file_that_is_still_being_written_is_not_taken(deployment, watch, monkeypatch):
    watcher = watch(deployment)
    lines = ["tenant: a\n", "canaries: scan\n", "models: [chat]\n", "timing: always\n"]
    with (deployment.folder / "policies/a.yaml").open("w", buffering=1) as file:
        between_looks(monkeypatch, lambda: lines and file.write(lines.pop(0)))
        deployment.write_policy("c", api_keys=[])
        watcher.poll()
        assert (watcher.config.policies["a"].profile, watcher.config.policies["c"].api_keys) == ("team", ())
        watcher.poll()
        watcher.poll()
    assert watcher.config.policies["a"].timing == "always"


def test_a_symlink_swap_in_the_middle_of_a_look_mixes_no_versions(tmp_path, monkeypatch):
    for version in ("..1", "..2"):
        (tmp_path / version).mkdir()
        for name in ("a.yaml", "b.yaml"):
            (tmp_path / version / name).write_text(version)
    (tmp_path / "..data").symlink_to("..1")
    (tmp_path / "..next").symlink_to("..2")
    for name in ("a.yaml", "b.yaml"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    files_seen = itertools.count()

    def swap_before_the_second_file():
        if next(files_seen) == 1:
            (tmp_path / "..next").replace(tmp_path / "..data")

    contents = FileScanner({}, on_progress=swap_before_the_second_file).read((str(tmp_path), FOLDER))
    assert [contents[str(tmp_path), name] for name in ("a.yaml", "b.yaml")] == [b"..2", b"..2"]


def test_a_read_that_hangs_times_out_once(tmp_path, monkeypatch, cleanup):
    os.mkfifo(tmp_path / "a.yaml")
    cleanup.callback(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    limits = []

    def short_alarm(seconds):
        limits.append(seconds)
        signal.setitimer(signal.ITIMER_REAL, seconds / 200)

    monkeypatch.setattr(signal, "alarm", short_alarm)
    changes = FileScanner({}, times_out=True).scan([(str(tmp_path), FOLDER)], force=False)
    assert changes[str(tmp_path), "a.yaml"] == errno.ETIMEDOUT
    assert limits == [scanner.READ_TIMEOUT_S, 0]


@pytest.mark.parametrize("name", ["cachewall.yaml", "c.yaml", "own.key"])
def test_a_lack_of_descriptors_is_not_blamed_on_a_file(deployment, watch, monkeypatch, name):
    watcher = watch(deployment)
    deployment.write_policy("c", api_keys=[])
    read = scanner.read_content
    with monkeypatch.context() as patch:
        patch.setattr(scanner, "read_content", lambda path: errno.EMFILE if path.endswith(name) else read(path))
        with pytest.raises(OwnTroubleError, match="out of file descriptors"):
            watcher.poll(force=True)
    assert watcher.problems == []
    watcher.poll()
    assert watcher.config.policies["c"].api_keys == ()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_child_is_replaced_and_no_change_is_missed(deployment, cleanup, monkeypatch, fate):
    monkeypatch.setattr("cachewall.config.scanner_process._SILENCE_S", 2)
    others = set(psutil.Process().children())
    watcher = Watcher(load_config(deployment.path))
    cleanup.callback(watcher.close)
    watcher.poll()
    [child] = set(psutil.Process().children()) - others
    child.send_signal(fate)
    (deployment.folder / "policies/a.yaml").unlink()
    (deployment.folder / "new.key").write_text("new")
    deployment.write_policy("c", credentials={"pool": {"api_key": {"file": "../new.key"}}})
    watcher.poll()
    assert watcher.config == load_config(deployment.path)
    watcher.close()
    assert set(psutil.Process().children()) <= others
