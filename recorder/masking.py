"""Hides secrets and home directories in text that goes into a trace."""

import os
import re
from collections.abc import Callable, Sequence

HIDDEN = "***"

# Whole words of a name, so that --hf-token and apiKey are secret, and --max-tokens is not. The
# shorter words are common in other names, such as num_key_value_heads, and count only at the end.
_SECRET_WORDS = re.compile(
    r"(?:token|secrets?|password|passwd|passphrase|(?:api|access|auth|private)_?key"
    r"|authorization|credentials?|webhook)(?:_|$)"
    r"|(?:^|_)(?:key|pass|pwd|pw|pat|auth|creds|cookie|signature|sig|dsn)$"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(["']?(?:\s*=\s*|:\s*))(?=\S)""")
_VALUE = re.compile(r"""b?"[^"]*"|b?'[^']*'|(?:(?:bearer|basic|token) +)?[^\s&]+""", re.IGNORECASE)
_OPTION = re.compile(r"(?<!\S)(--?[\w.-]{1,80})(\s+)(?=[^\s-])")
# A name and its value as items of a list, which is how a failed command is printed.
_ITEM = re.compile(r"""(["'])([\w.+-]{1,80})\1,\s*(?=b?["'](?!--))""")
_WORD = re.compile(r"(?<![\w.-])([A-Za-z][\w.-]{0,79})[ \t]+(?=[^\s=:])")
# With no dash, `=` or `:` to mark it as a setting, a name must end in one of these.
_SECRET_ENDING = re.compile(
    r"(?:^|_)(?:token|secret|password|passwd|passphrase|credentials?"
    r"|(?:api|access|auth|private|secret|wandb)_?key)$"
)
# In a sentence these follow such a name and are not its value: "password is wrong".
_GRAMMAR = re.compile(
    r"(?:a|and|are|as|at|authentication|by|can|cannot|could|does|expired|file|for|from|has|in"
    r"|invalid|is|may|missing|must|not|of|on|or|provided|required|should|that|the|to|was|when"
    r"|will|with)[.,;:]?$|[(-]",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]{1,500}\?)[^\s\"']+")
_KNOWN_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{12,}|(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza"
    r"|wandb_v1_)[\w-]{12,}|(?:AKIA|ASIA)[A-Z0-9]{12,}|eyJ[\w-]{8,}\.[\w.-]+"
    r"|(?i:bearer) +[\w.~+/=-]{8,})"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20,}")
_CASE_CHANGE = re.compile(r"[a-z][A-Z0-9]|[0-9][A-Za-z]")


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name[-80:]).lower()


def _is_secret_name(name: str) -> bool:
    return _SECRET_WORDS.search(_words(name)) is not None


def _names_next_item(word: str) -> bool:
    """Whether the argument or list item after this one is a secret."""
    if word.startswith("-"):
        return "=" not in word and _is_secret_name(word)
    return bool(re.fullmatch(r"[\w.+-]+", word) and _SECRET_ENDING.search(_words(word)))


def _names_next_word(name: str, value: str) -> bool:
    """The same in running text. Models have tokens too, so one of those must look like a key."""
    if not _names_next_item(name) or _GRAMMAR.match(value):
        return False
    is_plain_token = re.fullmatch(r"(?!.*(auth|access|api|hf|hub))[\w-]*token", name.lower())
    return not is_plain_token or bool(re.search(r"[A-Za-z].*\d|\d.*[A-Za-z]", value))


def mask(text: str) -> str:
    text = text.encode(errors="replace").decode()
    home = os.path.expanduser("~").rstrip("/")
    if home:
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    text = _mask_values(_WORD, _mask_named(text), lambda m, value: _names_next_word(m[1], value))
    return _LONG_WORD.sub(_mask_if_random, text)


def _mask_named(text: str) -> str:
    """Whatever is plainly marked as a secret, by its name or its form."""
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(HIDDEN, text))
    for names in (_ASSIGNMENT, _OPTION):
        text = _mask_values(names, text, lambda name, value: _is_secret_name(name[1]))
    text = _mask_values(_ITEM, text, lambda name, value: _names_next_item(name[2]))
    return _KNOWN_TOKEN.sub(HIDDEN, text)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    masked = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if _names_next_item(previous) and not argument.startswith("--"):
            masked.append(HIDDEN)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and _is_secret_name(name):
            masked.append(f"{mask(name)}={HIDDEN}")
        else:
            masked.append(mask(argument))
    return masked


def mask_tag(name: str, value: str) -> str:
    """A tag is meant to be read and is often a hash, so looking random does not hide it."""
    return HIDDEN if _is_secret_name(name) else _mask_named(value)


def _mask_values(
    names: re.Pattern[str], text: str, is_secret: Callable[[re.Match[str], str], bool]
) -> str:
    kept, start = [], 0
    for name in names.finditer(text):
        value = _VALUE.match(text, name.end())
        if value and name.start() >= start and is_secret(name, value[0]):
            kept.append(text[start : name.end()] + HIDDEN)
            start = value.end()
    return "".join(kept) + text[start:]


def _mask_if_random(match: re.Match[str]) -> str:
    """Names and paths are words with separators. Keys keep changing between cases and digits."""
    word = match[0]
    mixed = all(re.search(kind, word) for kind in ("[a-z]", "[A-Z]"))
    if mixed and len(_CASE_CHANGE.findall(word)) >= len(word) / 5:
        return HIDDEN
    return _UNBROKEN.sub(lambda run: HIDDEN if re.search(r"\d.*\d", run[0]) else run[0], word)
