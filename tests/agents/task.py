"""The task: two files each hold a random word, and the answer is both words.

No script reads the files. It can only repeat words that have reached the model, so a right answer shows that the tool
calls, their results, the agents' messages and the summary all got through.
"""

import json
import re
import secrets

FILES = ("north", "south")
PROMPT = "Find the words in the files north and south."
SUBTASK = "Report the word in the file "
SUMMARY = "Summary of the work so far: "

_WORD = re.compile(r"word-[0-9a-f]{8}")


def write_files(folder):
    """Write the files, and return the right answer."""
    words = [f"word-{secrets.token_hex(4)}" for _ in FILES]
    for name, word in zip(FILES, words, strict=True):
        (folder / name).write_text(word + "\n")
    return answer_from(words)


def words_in(value):
    return sorted(set(_WORD.findall(json.dumps(value))))


def answer_from(value):
    return "The words are " + " and ".join(words_in(value))


def assigned_file(value):
    """Return the file that a subagent's task names, or None."""
    match = re.search(SUBTASK + r"(\w+)", json.dumps(value))
    return match and match[1]
