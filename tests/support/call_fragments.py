"""The ways in which providers cut the tool calls of a chat stream into fragments."""

from tests.support.chat_replies import chunks_of

OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima"}'
SIGNATURE = {"extra_content": {"google": {"thought_signature": "c2ln"}}}


def fragment(index=None, call_id=None, name=None, arguments=None, **more):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    fields = {"index": index, "id": call_id, "function": function or None, **more}
    return {key: value for key, value in fields.items() if value is not None}


def call(call_id, name, arguments, **more):
    return fragment(None, call_id, name, arguments, type="function", **more)


def stream_of(fragments, finish="stop"):
    return chunks_of(*({"tool_calls": [one]} for one in fragments), finish=finish)


INDEXES = {
    "own": lambda number, step: number,
    "from one": lambda number, step: number + 1,
    "from minus one": lambda number, step: number - 1,
    "sparse": lambda number, step: 70_000 * number,
    "always zero": lambda number, step: 0,
    "none": lambda number, step: None,
    "first only": lambda number, step: None if step else number,
    "for each fragment": lambda number, step: 10 * number + step,
}
IDS = {
    "once": lambda call_id, step: None if step else call_id,
    "repeated": lambda call_id, step: call_id,
    "then empty": lambda call_id, step: "" if step else call_id,
    "then null": lambda call_id, step: "null" if step else call_id,
    "fresh": lambda call_id, step: f"{call_id}-{step}" if step else call_id,
}
NAMES = {
    "once": lambda name, step: None if step else name,
    "repeated": lambda name, step: name,
    "then empty": lambda name, step: "" if step else name,
}
CALLS = [
    call("c1", "weather", '{"city": "La Paz", "note": "a \\"}\\" {", "at": {"z": [1]}}'),
    call("c2", "weather", LIMA),
    call("c3", "clock", "{}"),
    call("c4", "clock", '{"zone": "Hz"}'),
]


def fragments_of(number, whole_call, indexes, ids, names, *, has_header):
    function = whole_call["function"]
    text = function["arguments"]
    pieces = [""] * has_header + list(filter(None, [text[:5], text[5:16], text[16:]]))
    return [
        fragment(
            INDEXES[indexes](number, step),
            IDS[ids](whole_call["id"], step),
            NAMES[names](function["name"], step),
            piece,
        )
        for step, piece in enumerate(pieces)
    ]


TWO = [call("c1", "weather", OSLO), call("c2", "clock", LIMA)]
ODD_STREAMS = {
    "a name in pieces": ([fragment(0, "c1", "wea"), fragment(0, None, "ther"), fragment(0, arguments=OSLO)], TWO[:1]),
    "a name that grows": ([fragment(0, "c1", "wea"), fragment(0, "c1", "weather", OSLO)], TWO[:1]),
    "the name last": ([fragment(0, "c1", None, OSLO), fragment(0, None, "weather")], TWO[:1]),
    "the name once more": ([fragment(0, "c1", "weather", OSLO), fragment(0, "c1", "weather", "")], TWO[:1]),
    "the id last": ([fragment(0, None, "weather", OSLO), fragment(0, "c1")], TWO[:1]),
    "ids alone": (
        [fragment(0, "c1"), fragment(0, None, "weather", OSLO), fragment(0, "c2"), fragment(0, None, "clock", LIMA)],
        TWO,
    ),
    "a fresh id alone at the end": ([fragment(0, "c1", "weather", OSLO), fragment(0, "c9", None, "")], TWO[:1]),
    "an empty entry at the end": ([fragment(0, "c1", "weather", OSLO), fragment(1, "", "", "")], TWO[:1]),
    "out of order": ([fragment(1, "c2", "clock", LIMA), fragment(0, "c1", "weather", OSLO)], TWO),
    "one id for all": (
        [fragment(0, "c", "weather", OSLO), fragment(1, "c", "weather", OSLO), fragment(1, "c", "weather", LIMA)],
        [call("c", "weather", OSLO), call("c", "weather", OSLO), call("c", "weather", LIMA)],
    ),
    "no ids": (
        [fragment(None, "", "weather", OSLO), fragment(None, "", "weather", OSLO)],
        [call("", "weather", OSLO)] * 2,
    ),
    "no ids, and names ahead": (
        [fragment(0, None, "weather"), fragment(0, arguments=OSLO)] * 2,
        [call(None, "weather", OSLO)] * 2,
    ),
    "no arguments": (
        [fragment(0, "c1", "clock"), fragment(0, "c2", "clock", ""), fragment(0, None, "weather", OSLO)],
        [call("c1", "clock", ""), call("c2", "clock", ""), call(None, "weather", OSLO)],
    ),
    "a placeholder": ([fragment(0, "c1", "weather", "{}"), fragment(0, arguments=OSLO)], TWO[:1]),
    "all of it once more": (
        [fragment(0, "c1", "weather", OSLO[:4]), fragment(0, arguments=OSLO[4:]), fragment(0, "c1", "weather", OSLO)],
        TWO[:1],
    ),
    "a signature of its own": (
        [fragment(None, "c1", "weather", OSLO), SIGNATURE, fragment(None, "c2", "clock", LIMA)],
        [TWO[0] | SIGNATURE, TWO[1]],
    ),
    "a repeated signature": (
        [fragment(0, "c1", "weather", OSLO[:4], **SIGNATURE), fragment(0, arguments=OSLO[4:], **SIGNATURE)],
        [TWO[0] | SIGNATURE],
    ),
    "objects": (
        [fragment(0, "c1", "weather", {"city": "Oslo"}), fragment(0, "c2", "clock", {})],
        [call("c1", "weather", {"city": "Oslo"}), call("c2", "clock", {})],
    ),
    "custom tools": (
        [
            {"index": 0, "id": "c1", "custom": {"name": "run", "input": "{a}"}},
            {"index": 0, "custom": {"name": "run", "input": "{b} quiz"}},
            {"index": 0, "id": "c2", "custom": {"name": "run", "input": "c"}},
        ],
        [
            {"id": "c1", "type": "custom", "custom": {"name": "run", "input": "{a}{b} quiz"}},
            {"id": "c2", "type": "custom", "custom": {"name": "run", "input": "c"}},
        ],
    ),
}
