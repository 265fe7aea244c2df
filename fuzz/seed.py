"""seed.py TARGET: fills corpus/TARGET and corpus/TARGET.dict from the repository's own files and tests."""

import hashlib
import re
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LITERAL = re.compile(r'''r#"(.*?)"#|\br"([^"]*)"|"((?:[^"\\]|\\.)*)"|//[^\n]*|'(?:[^'\\]|\\.)\'''', re.S)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0"}


def texts(*globs):
    return [path.read_text() for glob in globs for path in sorted(ROOT.glob(glob))]


def literals(*globs):
    """The string literals of some Rust files."""

    def unescape(text):
        return re.sub(r"\\(\n\s*|.)", lambda it: ESCAPES.get(it[1], it[1].strip()), text)

    found = (match for text in texts(*globs) for match in LITERAL.findall(text))
    return [hashed or raw or unescape(plain) for hashed, raw, plain in found if hashed or raw or plain]


def examples():
    return [block for page in texts("docs/*/*.md") for block in re.findall(r"```yaml\n(.*?)```", page, re.S)]


def policy():
    parts = [it for it in literals("crates/policy/tests/**/*.rs") + examples() if ": " in it]
    headed = [f"version: 1\nname: {name}\n{part}" for part in parts for name in ("p", "secure-sandbox-policy")]
    return texts("policy/**/*.yml", "tests/e2e/fixtures/*.yml") + examples() + headed


def config():
    sections = [f"dlp: {{{it}}}" for it in literals("crates/dlp/tests/redaction/config.rs")]
    return texts("packaging/config.yml") + examples() + literals("crates/session/src/config/tests.rs") + sections


def framing():
    def frame(kind, flags, payload):
        return len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, 1]) + payload

    message = b"\0\0\0\0\x07\x22\x05\x08\x01\x1a\x01x"
    frames = [frame(kind, flags, message) for kind in range(10) for flags in (0, 1)]
    return frames + [b"".join(frames[::2])] + literals("shim/src/settings.rs")


def feeds():
    found = literals("crates/egress/tests/feeds.rs")
    return found + ["a" * 65530 + ".test\nb.test", "ü" * 30000]


def installs():
    return [line for it in literals("crates/packages/tests/**/*.rs", "crates/policy/src/wrappers.rs") for line in it.split("|")]


def locks():
    return ["\n\n".join(texts("Cargo.lock")[0].split("\n\n")[:8])] + literals("crates/packages/tests/**/*.rs")


def push():
    def line(text):
        return b"%04x%s" % (len(text) + 4, text)

    def entry(kind, content, base=b""):
        # Blocks that are stored, and not compressed, let the fuzzer see into them.
        return bytes([0x80 | kind << 4 | len(content) & 15, len(content) >> 4]) + base + zlib.compress(content, 0)

    old, zero = b"1" * 40, b"0" * 40
    commit = b"tree %s\nparent %s\n\nx" % (zero, old)
    name, first = hashlib.sha1(b"commit %d\0%s" % (len(commit), commit)), entry(1, commit)
    delta = bytes([len(commit), len(commit) + 1, 0x90, len(commit), 1, 121])
    rests = [entry(3, b"blob"), entry(6, delta, bytes([len(first)])), entry(7, delta, name.digest())]
    commands = [b"%s %s refs/heads/x" % pair for pair in [(old, name.hexdigest().encode()), (old, b"2" * 40), (old, zero)]]
    heads = [line(b"shallow " + zero) + line(it + b"\0push-options") + b"0000" + line(b"o") for it in commands]
    signed = [b"push-cert\0", b"nonce 1\n", b"\n", commands[0] + b"\n", b"-----BEGIN \n", b"push-cert-end\n"]
    heads.append(b"".join(map(line, signed)))
    return [head + b"0000PACK\0\0\0\2\0\0\0\2" + first + rest for head in heads for rest in rests]


def redactor():
    found = literals("crates/dlp/tests/**/*.rs")
    patterns = [pattern for it in found for pattern in re.findall(r"regex: '(.*?)'", it)]
    custom = [f"{pattern}\0a known value\0{pattern} a known value" for pattern in patterns]
    return found + custom + texts("crates/dlp/detectors.txt") + ["token=" + "aB3" * 12000]


# The seeds of each target, and the files whose words make its dictionary.
TARGETS = {
    "config": (config, ["crates/session/src/config/*.rs", "docs/reference/config.md"]),
    "feeds": (feeds, ["crates/egress/src/feeds/list.rs"]),
    "framing": (framing, ["shim/src/settings.rs"]),
    "installs": (installs, ["crates/packages/src/commands/*.rs"]),
    "locks": (locks, ["crates/packages/src/locks/*.rs"]),
    "policy": (policy, ["crates/policy/src/document.rs", "policy/**/*.yml"]),
    "push": (push, ["crates/egress/src/git/commands.rs"]),
    "redactor": (redactor, ["crates/dlp/detectors.txt"]),
}

seeds, sources = TARGETS[sys.argv[1]]
corpus = ROOT / "fuzz/corpus" / sys.argv[1]
corpus.mkdir(parents=True, exist_ok=True)
for seed in seeds():
    content = seed if isinstance(seed, bytes) else seed.encode()
    (corpus / hashlib.sha1(content).hexdigest()).write_bytes(content)
words = {word for text in texts(*sources) for word in re.findall(r"[-@\w]{2,40}", text, re.A)}
words |= {"{a,b}", "**", "${HOME}", "${A:-b}", "&a ", "*a", "<<: ", "(?i)", "{99}"}
corpus.with_suffix(".dict").write_text("".join(f'"{word}"\n' for word in sorted(words)))
