"""A small Django site. Importing it configures Django."""

import json

import django
from django.conf import settings
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path

import bagtag
from tests.support.services import seen

settings.configure(
    ROOT_URLCONF=__name__,
    SECRET_KEY="not secret",
    ALLOWED_HOSTS=["*"],
    LOGGING_CONFIG=None,
    MIDDLEWARE=[f"{__name__}.sign_in"],
)
django.setup()


def sign_in(get_response):
    def middleware(request):
        if "x-user" in request.headers:
            bagtag.identify(user_id=request.headers["x-user"])
        return get_response(request)

    return middleware


def stream(request):
    def chunks():
        for _ in range(2):
            yield json.dumps(seen()) + "\n"

    async def async_chunks():
        for chunk in chunks():
            yield chunk

    return StreamingHttpResponse(async_chunks() if hasattr(request, "scope") else chunks())


def crash(request):
    raise LookupError("no such order")


def work(request):
    """Does whatever the test has put in the WSGI environ."""
    request.META["test.work"]()
    return JsonResponse({})


urlpatterns = [
    path("", lambda request: JsonResponse(seen())),
    path("stream", stream),
    path("crash", crash),
    path("work", work),
]
