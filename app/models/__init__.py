"""The tables."""

from app.models.accounts import STAFF_ROLES, TENANT_ROLES, ApiKey, Role, Source, Tenant, User
from app.models.channels import Channel, Route
from app.models.deliveries import Attempt, Delivery, Job, Lane, Status
from app.models.messages import IdempotencyKey, Message
from app.models.records import AuditEntry, Event
from app.models.workers import Worker

__all__ = [
    "STAFF_ROLES",
    "TENANT_ROLES",
    "ApiKey",
    "Attempt",
    "AuditEntry",
    "Channel",
    "Delivery",
    "Event",
    "IdempotencyKey",
    "Job",
    "Lane",
    "Message",
    "Role",
    "Route",
    "Source",
    "Status",
    "Tenant",
    "User",
    "Worker",
]
