"""liftmq and java.util.Properties read the same keys and values from the same text."""

import json
import random
import re
import subprocess

from liftmq.config.entries import ConfigError, parse_properties

READER = """
import java.io.*;
import java.util.*;

public class Reading {
    static String hex(String text) throws IOException {
        StringBuilder digits = new StringBuilder();
        for (byte each : text.getBytes("UTF-8")) digits.append(String.format("%02x", each));
        return '"' + digits.toString() + '"';
    }

    public static void main(String[] arguments) throws IOException {
        for (String text : new String(System.in.readAllBytes(), "UTF-8").split("\\0", -1)) {
            Properties read = new Properties();
            StringJoiner pairs = new StringJoiner(",", "{", "}");
            try {
                read.load(new StringReader(text));
                for (String key : read.stringPropertyNames())
                    pairs.add(hex(key) + ":" + hex(read.getProperty(key)));
                System.out.println(pairs);
            } catch (IllegalArgumentException badEscape) {
                System.out.println("null");
            }
        }
    }
}
"""
PIECES = [
    *"ab=:#!",
    " ",
    " ",
    "\t",
    "\f",
    "\n",
    "\n",
    "\r",
    "\r\n",
    "\\",
    "\\",
    "\\\n",
    "\\t",
    "\\u0041",
    "\\u",
    "中",
]


def ours(text):
    try:
        return plain({entry.key: entry.value for entry in parse_properties(text, "f")})
    except ConfigError:
        return None


def plain(table):
    """liftmq trims values, and takes any kind of blank for a space. A line with no key sets nothing."""
    return sorted(
        {(re.sub(r"\s", " ", key), re.sub(r"\s", " ", value).strip()) for key, value in table.items() if key}
    )


def test_random_texts_are_read_alike(tmp_path):
    chance = random.Random(12)
    texts = ["".join(chance.choices(PIECES, k=chance.randrange(1, 12))) for _ in range(5000)]
    (tmp_path / "Reading.java").write_text(READER)
    printed = subprocess.check_output(["java", tmp_path / "Reading.java"], input="\0".join(texts).encode())
    differing = []
    for text, line in zip(texts, printed.splitlines(), strict=True):
        table = json.loads(line)
        javas = (
            None
            if table is None
            else plain(
                {bytes.fromhex(key).decode(): bytes.fromhex(value).decode() for key, value in table.items()}
            )
        )
        if ours(text) != javas:
            differing.append((text, ours(text), javas))
    assert not differing, differing[:20]
