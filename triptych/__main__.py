from triptych.cli import app

app(prog_name="triptych")
