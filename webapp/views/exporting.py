"""The pages that export a dataset."""

from django.urls import URLPattern

urlpatterns: list[URLPattern] = []
