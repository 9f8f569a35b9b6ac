"""The pages that give back a form which arrived after its session had ended, or with an outdated CSRF token."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from webapp import unsent
from webapp.access import ask_to_sign_in, member, needs
from webapp.models import Role
from webapp.unsent import UnsentForm
from webapp.views import accounts, problems


@needs(Role.VIEWER)
@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def unsent_forms(request: HttpRequest) -> HttpResponse:
    """A POST discards one: the middleware forgets whichever form a request names."""
    if not (forms := unsent.waiting(request)):
        return redirect("home")
    if request.method == "POST":
        return redirect("unsent")
    return _offer(request, forms, "Your session had ended, so this was not carried out.", 200)


@never_cache
def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Signing in renews the token, so every page that was open at the time ends up here."""
    cross_site = request.headers.get("Sec-Fetch-Site", "same-origin") not in ("same-origin", "none")
    if cross_site or not reason.startswith("CSRF "):  # Django's other reasons are about the origin
        detail = f"This form came from another site, so nothing was done. Is ROLLYARD_URL right? {reason}"
        return problems.problem(request, 403, "Not allowed", detail, with_typed=False)
    if request.path.startswith(reverse("sign_in")):
        return accounts.stale_form(request)
    if request.path.startswith("/api/"):
        return problems.problem(request, 403, "Not allowed", reason)
    if not request.user.is_authenticated:
        return ask_to_sign_in(request)
    return _offer(request, [UnsentForm.of(request)], "The form was opened before you last signed in.", 403)


def _offer(request: HttpRequest, forms: list[UnsentForm], cause: str, status: int) -> HttpResponse:
    context = {"forms": [(form, form.hidden_fields(member(request).pk)) for form in forms], "cause": cause}
    return render(request, "unsent.html", context, status=status)
