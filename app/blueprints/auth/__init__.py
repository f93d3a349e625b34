"""Signing in and out."""

import re
from dataclasses import dataclass

from flask import Blueprint, Flask, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_login import LoginManager, current_user, login_user, logout_user
from flask_wtf import FlaskForm
from wtforms import EmailField, PasswordField
from wtforms.validators import InputRequired, Length, Regexp

from app.models import User
from app.services import users
from app.validation import ONE_LINE

blueprint = Blueprint("auth", __name__)


@dataclass
class Visitor:
    """A signed-in user, as Flask-Login wants one."""

    user: User
    is_active = is_authenticated = True
    is_anonymous = False

    def get_id(self) -> str:
        return self.user.session_token

    @property
    def area(self) -> str:
        return "admin" if self.user.tenant_id is None else "portal"


class LoginForm(FlaskForm):
    email = EmailField(
        "Email",
        [InputRequired(), Length(max=320), Regexp(ONE_LINE, message="Enter an email address.")],
        render_kw={"autofocus": True, "autocomplete": "username"},
    )
    password = PasswordField(
        "Password",
        [InputRequired(), Length(max=users.MAX_PASSWORD_LENGTH)],
        render_kw={"autocomplete": "current-password"},
    )


def init_app(app: Flask) -> None:
    manager = LoginManager(app, add_context_processor=False)
    manager.user_loader(_load_visitor)
    app.register_blueprint(blueprint)


def _load_visitor(session_token: str) -> Visitor | None:
    user = users.user_of_session(session_token)
    return Visitor(user) if user else None


@blueprint.get("/")
def home() -> ResponseReturnValue:
    if not current_user.is_authenticated:
        return redirect(url_for(".login"))
    return redirect(url_for(f"{current_user.area}.deliveries.index"))


@blueprint.route("/login", methods=["GET", "POST"])
def login() -> ResponseReturnValue:
    form = LoginForm()
    if not form.validate_on_submit():
        return render_template("auth/login.html", form=form)
    user = users.check_login(form.email.data or "", form.password.data or "")
    if user is None:
        form.form_errors.append("That email and password do not match.")
        return render_template("auth/login.html", form=form), 401
    session.clear()
    login_user(Visitor(user))
    return redirect(_safe_next(), 303)


@blueprint.post("/logout")
def logout() -> ResponseReturnValue:
    logout_user()
    session.clear()
    return redirect(url_for(".login"), 303)


def _safe_next() -> str:
    """Only a page of the user's own area, and so never another site."""
    target = request.args.get("next", "")
    own_page = re.fullmatch(rf"/{current_user.area}/[\x21-\x5b\x5d-\x7e]*", target)
    return target if own_page and ".." not in target.partition("?")[0] else url_for(".home")
