"""The pages that import a dataset."""

from django.urls import URLPattern

urlpatterns: list[URLPattern] = []
