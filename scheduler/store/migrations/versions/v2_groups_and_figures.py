"""Jobs can be found by their group, and events have figures."""

import contextlib
import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("events", sa.Column("figures", sa.Text, nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("group_id", sa.Text, nullable=False, server_default=""))
    op.create_index("ix_jobs_group_id", "jobs", ["group_id"])
    jobs = sa.table("jobs", sa.column("id"), sa.column("body"), sa.column("group_id"))
    for row in op.get_bind().execute(sa.select(jobs.c.id, jobs.c.body)).all():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A damaged job stays so.
            group = str(json.loads(row.body)["group"])
            op.execute(jobs.update().where(jobs.c.id == row.id).values(group_id=group))
