"""Writing events as SSE, with the liberties that the standard allows."""

import json


def loosely_framed(rng, events):
    """Return the stream in pieces, which may end anywhere: inside a character, or between CR and LF."""
    line_end = rng.choice(["\n", "\r\n", "\r"])
    colon = rng.choice([": ", ":"])
    lines = []
    for event in events:
        lines += rng.choice([[], [], [": a comment"], [": keep-alive", ""]])
        if isinstance(event, str):
            data = event
        else:
            data = json.dumps(event, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, None, 0]))
            if "type" in event:
                lines.append(f"event{colon}{event['type']}")
        lines += [f"data{colon}{line}" for line in data.split("\n")]
        lines += rng.choice([[""], [""], ["retry: 1000", ""]])
    stream = "".join(line + line_end for line in lines).encode()
    cuts = sorted(rng.sample(range(1, len(stream)), k=rng.choice([0, 3, 20])))
    return [stream[start:end] for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True)]
