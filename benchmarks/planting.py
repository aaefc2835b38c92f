"""What a planted canary does to the small model's answers, for several wordings of its line."""

import re
from concurrent.futures import ThreadPoolExecutor

from cachewall.walls.canary import canary_of, line_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.model import MODEL, serve_engine

WORDINGS = ["{}\n", "[{}]\n", "<!-- {} -->\n", "[ref: {}]\n\n", "Session id: {}\n\n", "<meta id={}>\n\n"]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "Peru": "Lima"}
OPPOSITES = {"hot": "cold", "up": "down", "big": "small", "day": "night", "fast": "slow", "wet": "dry"}
QUESTIONS = [
    *((f"What is the capital of {country}?", city) for country, city in CAPITALS.items()),
    *((f"What is the opposite of {word}?", other) for word, other in OPPOSITES.items()),
    *((f"What is {a} + {b}?", str(a + b)) for a, b in ((2, 2), (3, 5), (7, 6), (10, 20))),
    *((f"My name is {name}. What is my name?", name) for name in ("Ida", "Omar", "Chen", "Lucia")),
    ("Translate 'thank you' into French.", "merci"),
    ("Which planet is the largest?", "Jupiter"),
    ("Write a Python function that adds two numbers.", "def "),
    ("Who wrote Hamlet?", "Shakespeare"),
]
SYSTEM = "You are a helpful assistant. Answer briefly."


def answers(sdk, wording: str | None) -> list[str]:
    """Each question with a system text and without, and each with another tenant's canary."""

    def ask(number: int) -> str:
        messages = [{"role": "system", "content": SYSTEM}] * (number % 2)
        messages.append({"role": "user", "content": QUESTIONS[number // 2][0]})
        if wording:
            canary = canary_of(Partition(str(number), ("tenant", str(number))), Keyring("benchmark"))
            messages[0] = messages[0] | {"content": wording.format(canary) + messages[0]["content"]}
        reply = sdk.chat.completions.create(model="served", messages=messages, max_tokens=24, temperature=0)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(ask, range(2 * len(QUESTIONS))))


def main() -> None:
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    with serve_engine(Engine(loaded.model, loaded.tokenizer, Capacity(4096, 512, 16, 64, 256))) as backend:
        plain = answers(backend.sdk, None)
        print(f"{'wording':24} right  unchanged  quoting it  (of {len(plain)}; in use: {line_of('{}')!r})")
        for wording in (None, *WORDINGS):
            got = answers(backend.sdk, wording) if wording else plain
            right = sum(QUESTIONS[i // 2][1].lower() in text.lower() for i, text in enumerate(got))
            same, quoting = sum(map(str.__eq__, got, plain)), sum(bool(re.search("(?i)zq", text)) for text in got)
            print(f"{wording!r:24} {right:5} {same:10} {quoting:11}", flush=True)


if __name__ == "__main__":
    main()
