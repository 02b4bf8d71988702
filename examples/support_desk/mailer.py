"""A Celery worker that writes receipts. Its queue is a folder, so that there is no broker to install."""

import os
from pathlib import Path

from celery import Celery
from celery.utils.log import get_task_logger
from opentelemetry import trace

import bagtag

bagtag.setup()
log = get_task_logger("mailer")
folder = Path(os.environ["DESK_FOLDER"])

app = Celery("mailer", broker="filesystem://localhost")
app.conf.worker_task_log_format = "mailer   [%(request_id).8s %(user_id)s] %(message)s"
app.conf.worker_enable_remote_control = False
app.conf.broker_transport_options = {
    "data_folder_in": folder,
    "data_folder_out": folder,
    "control_folder": folder / "control",
}


@app.task
def send_receipt(order: int) -> None:
    with trace.get_tracer("mailer").start_as_current_span("send receipt"):
        log.warning("sending the receipt for order %d", order)
        (folder / "receipt.txt").write_text(f"To {bagtag.current().user_id}: order {order} is refunded.")
