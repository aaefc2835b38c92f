import random

import pytest

from cachewall.config.policy import Redact
from cachewall.walls.redaction import Redactor, SensitiveTextError
from cachewall.walls.slices import SLICE_LENGTH
from tests.support.requests import PATHS, plain

EVERYTHING = Redactor(Redact(("secrets", "cards", "emails")))
BODY = "a1B2" * 12
PEM = f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\n{BODY}\n{BODY}==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("kind", "found"),
    [
        *(("secret", prefix + BODY) for prefix in ("sk-", "sk-ant-api03-", "ghp_", "hf_", "gsk_", "xoxb-", "sk_live_")),
        ("secret", "AKIA" + "A1B2" * 4),
        ("secret", "AIza" + BODY[:35]),
        ("private key", PEM),
        ("private key", PEM.replace("\n", "\\n")),
        ("private key", PEM.replace("\n", '"\n   2→"')),
        ("private key", PEM.partition("\n-----END")[0]),
        ("card", "4111111111111111"),
        ("card", "5555-5555-5555-4444"),
        ("card", "3782 822463 10005"),
        ("email", "jo.ünal+x@mail.example.org"),
    ],
)
@pytest.mark.parametrize(("before", "after"), [("", ""), ("Voilà: ", ", and more"), ('"key\\n', '"'), ("(", ")")])
def test_what_is_found(kind, found, before, after):
    assert EVERYTHING.apply(before + found + after) == f"{before}[REDACTED {kind}]{after}"


@pytest.mark.parametrize(
    "escape",
    ["\x1b[31m", "\x1b[1;38;5;9m", "\\x1b[0m", "\\u001b[0m", "Bearer%20", "%3D", "\\u0022", "\\x22", "\\t", "=3D"],
)
@pytest.mark.parametrize(("kind", "found"), [("secret", "sk-" + BODY), ("card", "4111111111111111")])
def test_an_escape_is_a_boundary(escape, kind, found):
    assert EVERYTHING.apply(f"key{escape}{found}") == f"key{escape}[REDACTED {kind}]"


def test_every_free_string_is_redacted(deploy, upstream):
    secret = "sk-" + BODY
    call = {"id": secret, "type": "function", "function": {"name": secret, "arguments": "{}"}}
    messages = [
        {"role": "user", "name": secret, "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": secret, "content": "Done"},
    ]
    gateway = deploy(upstream.url, tenants={"a": {"redact": {"detect": ["secrets"]}}, "b": {}})
    for tenant in "ab":
        assert gateway.chat(tenant, messages=messages, stop=secret).status_code == 200
    assert [seen.raw.count(BODY[:20].encode()) > 0 for seen in upstream.seen] == [False, True]


def test_only_the_secret_part_goes():
    assert EVERYTHING.apply("postgres://app:p@ss@localhost/db") == "postgres://app:[REDACTED password]@localhost/db"
    assert EVERYTHING.apply("2024 4111 1111 1111 1111 12 28") == "2024 [REDACTED card] 12 28"
    assert EVERYTHING.apply(f"aws_secret_access_key = {BODY[:40]}") == "aws_secret_access_key = [REDACTED secret]"
    assert (
        Redactor(Redact(("cards",), ("(?i)acme-[0-9]+",))).apply("Acme-12 and acme-3")
        == "[REDACTED pattern] and [REDACTED pattern]"
    )


@pytest.mark.parametrize(
    "text",
    [
        "4111111111111112",
        "0.4111111111111111",
        "1797000000008",
        "task-" + BODY,
        "https://example.org:8443/a",
        "@decorator.name",
        "logo@2x.png",
        "It starts with -----BEGIN PRIVATE KEY----- and fails.",
    ],
)
def test_what_is_left_alone(text):
    assert EVERYTHING.apply(text) == text


def test_text_made_to_be_slow_is_still_passed_whole():
    for unit in ("a@", "1234 ", "sk-a ", "-----BEGIN ", "a://b:"):
        assert EVERYTHING.apply(unit * 50_000) == unit * 50_000


SAMPLES = [
    *("sk-" + BODY, "xoxb-" + BODY[:10], "AKIA" + "A1B2" * 4, BODY + "a1B2JQQJ99" + BODY[:20]),
    *("sk-a-few-plain-words-in-a-row", "_cw_" + BODY[:20], "api\N{KELVIN SIGN}ey=" + BODY),
    *(f"eyJ{BODY}.eyJ{BODY}.{BODY}", "eyJ" + BODY, "a://b:c@d@", PEM),
    *("4111111111111111", "4111111111111112", "0.4111111111111111", "3782\xa0822463-10005", "4242 " * 6, "4111 " * 6),
    *("a@b.cc", "é²@b.中文", "git@b.cc", "logo@2x.png", f"a@b.cc.{'1' * 200}.dd", "a@b.é"),
    *("\\n", "%20", "%" + "25" * 70, "\x1b[" + "0;" * 100 + "m", "\x9b0m", "_", " ", " ", ".", "😀"),
]


@pytest.mark.parametrize("seed", range(10))
def test_findings_that_are_close_together_are_replaced_as_each_is_alone(seed):
    """Few matches are found by RE2 and many by `re`, in windows whose ends fall anywhere."""
    chooser = random.Random(seed)
    samples = chooser.sample(SAMPLES, 8)
    lines = ["".join(chooser.choices(samples, k=2)) for _ in range(600)]
    alone = {line: EVERYTHING.apply(line) for line in set(lines)}
    expected = [alone[line] for line in lines]
    assert expected != lines
    assert EVERYTHING.apply("\n".join(lines)).split("\n") == "\n".join(expected).split("\n")
    assert EVERYTHING.apply_all(lines) == expected


def is_card(groups):
    digits = "".join(groups)
    doubled = "".join(str(2 * int(digit)) for digit in digits[-2::-2])
    return digits[0] in "23456" and sum(map(int, doubled + digits[-1::-2])) % 10 == 0


@pytest.mark.parametrize("before", ["(", "\\n"])
@pytest.mark.parametrize("lengths", [(13,), (19,), (4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 1), (4, 4, 4, 4, 3)])
def test_among_many_numbers_just_those_that_pass_luhns_check_go(lengths, before):
    chooser = random.Random(0)
    numbers = []
    expected = []
    for _ in range(1500):
        groups = ["".join(chooser.choices("0123456789", k=length)) for length in lengths]
        number = chooser.choice(" -\xa0").join(groups)
        numbers.append(before + number)
        has_card_at_start = len(groups) == 5 and is_card(groups[:4])
        has_card_at_end = len(groups) == 5 and is_card(groups[1:])
        if is_card(groups) or (has_card_at_start and has_card_at_end):
            number = "[REDACTED card]"
        elif has_card_at_start:
            number = "[REDACTED card]" + number[-4:]
        elif has_card_at_end:
            number = number[:5] + "[REDACTED card]"
        expected.append(before + number)
    assert EVERYTHING.apply(",".join(numbers)).split(",") == expected


@pytest.mark.parametrize(
    ("before", "kind", "found"),
    [("", "secret", "sk-" + "a" * 40_000), ("a://:", "password", "é" * 40_000), ("", "email", "é" * 40_000 + "@b.cc")],
    ids=["key", "password", "address"],
)
def test_a_match_longer_than_any_window_goes_whole(before, kind, found):
    crowd = "xoxb-aaaaaaaaaa a://:b@ a@b.cc " * 30
    redacted = EVERYTHING.apply(crowd)
    assert EVERYTHING.apply(f"{crowd}{before}{found}@ {crowd}") == f"{redacted}{before}[REDACTED {kind}]@ {redacted}"


def test_a_character_at_the_end_of_a_slice_stays_whole():
    filler = "😀" * (SLICE_LENGTH + 1)
    assert EVERYTHING.apply(f" {filler}a@b.cc {filler}") == f" {filler}[REDACTED email] {filler}"


def test_texts_that_are_redacted_together_do_not_run_into_each_other():
    texts = ["-----BEGIN PRIVATE KEY-----", BODY, "4111 1111", "1111 1111", "", "a@b.cc"]
    assert EVERYTHING.apply_all(texts) == [*texts[:-1], "[REDACTED email]"]
    assert Redactor(Redact((), ("^b",))).apply_all(["ab", "ba"]) == ["ab", "[REDACTED pattern]a"]
    with pytest.raises(SensitiveTextError, match="e-mail"):
        Redactor(Redact(("cards", "emails"), action="refuse")).apply_all(["a@b.cc", "4111111111111111"])


def test_arguments_stay_json_and_signed_blocks_stay_as_they_are(deploy, upstream):
    gateway = deploy(upstream.url, tenants={"a": {"redact": {"detect": "cards"}}})
    call = {"id": "1", "function": {"name": "pay", "arguments": '{"card": 4111111111111111}'}}
    gateway.chat(messages=[{"role": "user", "content": "Pay"}, {"role": "assistant", "tool_calls": [call]}])
    assert (
        upstream.seen[0].body["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"card":"[REDACTED card]"}'
    )
    blocks = [
        {"type": "thinking", "thinking": "4111111111111111", "signature": signature} for signature in ("c2ln", "")
    ]
    gateway.post("/v1/messages", json=plain("messages", messages=[{"role": "assistant", "content": blocks}]))
    assert [block["thinking"] for block in upstream.seen[1].body["messages"][0]["content"]] == [
        "4111111111111111",
        "[REDACTED card]",
    ]


@pytest.mark.parametrize("dialect", PATHS)
def test_a_policy_can_refuse_instead(deploy, provider, dialect):
    gateway = deploy(
        provider.url, kind="generic", tenants={"a": {"redact": {"detect": "cards", "action": "refuse"}}, "b": {}}
    )
    refused, passed = (gateway.post(PATHS[dialect], tenant, json=plain(dialect, "4111111111111111")) for tenant in "ab")
    assert refused.status_code == 400 and "a card number" in refused.text and "4111" not in refused.text
    assert passed.status_code == 200 and len(provider.seen) == 1
