"""Fills in and sends the forms of a page as a browser would, with their hidden fields and with CSRF checks on."""

import copy
from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urljoin

from django.test import Client


@dataclass
class PageForm:
    action: str
    values: dict = field(default_factory=dict)
    buttons: dict = field(default_factory=dict)  # text → what it adds


class _Forms(HTMLParser):
    def __init__(self, address):
        super().__init__()
        self.address, self.forms, self.form, self.open, self.text = address, [], None, {}, ""

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form" and given.get("method") == "post":
            self.form = PageForm(urljoin(self.address, given.get("action") or ""))
            self.forms.append(self.form)
        elif self.form is None:
            return
        elif tag == "input" and "name" in given and (given.get("type") != "checkbox" or "checked" in given):
            unset = "on" if given.get("type") == "checkbox" else ""
            self.form.values.setdefault(given["name"], []).append(given.get("value") or unset)
        elif tag in ("select", "textarea", "button"):
            self.open, self.text = given, ""
        elif tag == "option" and "name" in self.open:
            self.option, self.text = given, ""

    def handle_data(self, data):
        self.text += data

    def handle_endtag(self, tag):
        if self.form is None:
            return
        name = self.open.get("name")
        if tag == "option" and name and (name not in self.form.values or "selected" in self.option):
            self.form.values[name] = [self.option.get("value", self.text)]
        elif tag == "textarea" and name:
            self.form.values[name] = [self.text.removeprefix("\n").replace("\n", "\r\n")]
        elif tag == "button":
            self.form.buttons[self.text.strip()] = {name: self.open["value"]} if name else {}
        elif tag == "form":
            self.form = None
        if tag in ("select", "textarea", "button"):
            self.open = {}


def browser(user=None):
    client = Client(enforce_csrf_checks=True)
    if user:
        client.force_login(user)
    return client


def twin(client):
    """The same browser, for a request that leaves before an earlier answer has arrived."""
    other = browser()
    other.cookies = copy.deepcopy(client.cookies)
    return other


def form_on(page, button, **having):
    """The first form with that button, and with the given values."""
    parser = _Forms(page.wsgi_request.get_full_path())
    parser.feed(page.text)
    for form in parser.forms:
        if button in form.buttons and all(form.values.get(name) == [str(value)] for name, value in having.items()):
            form.values |= form.buttons[button]
            return form
    raise AssertionError(f"No form has the button {button}: {[list(each.buttons) for each in parser.forms]}")


def send(client, form, **typed):
    return client.post(form.action, form.values | typed, follow=True)


def press(client, address, button, **typed):
    return send(client, form_on(client.get(address, follow=True), button), **typed)


def complaints(page):
    """The page's error status, or else the error messages that it shows."""
    if page.status_code != 200:
        return [page.status_code]
    return page.text.split('class="notice bad" role=')[1:]
