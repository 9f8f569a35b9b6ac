"""Reading pages as a person does: their words, and where their links and forms lead."""

import html
import re

from jobs.models import Benchmark


def words(response):
    body = response.text.partition("<main")[2].partition(">")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


def link(response, text):
    """The address of the first link whose words begin with `text`."""
    for escaped, inner in re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', response.text, re.DOTALL):
        if " ".join(re.sub(r"<[^>]+>", " ", inner).split()).startswith(text):
            address = html.unescape(escaped)
            return response.request["PATH_INFO"] + address if address.startswith("?") else address
    raise AssertionError(f"no link says {text}")


def opened(client, address):
    """The outcomes of the episodes that a link opens, as sorted letters."""
    page = client.get(address).context["list"]["page"]
    assert not page.has_other_pages()
    return "".join(sorted(episode.outcome[0].upper() for episode in page))


def board_address(name="toy/point"):
    return f"/leaderboards/{Benchmark.objects.get(name=name).pk}/"


def board(client, name="toy/point", **query):
    return client.get("/api/v1/leaderboard", {"benchmark": name, **query}).json()["groups"][0]


def won(count, of):
    return "S" * count + "F" * (of - count)
