"""Addresses that are used away from the page or reply that shows them."""

from flask import request, url_for

from app.settings import current_settings


def public_url() -> str:
    return current_settings().public_url or request.host_url.rstrip("/")


def link_url(token: str) -> str:
    return public_url() + url_for("auth.use_link", token=token)
