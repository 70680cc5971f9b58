"""`spectune schema`."""

from tuner.cli.options import AsJson


def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of the study file, for editors."""
    from tuner.cli.output import print_json
    from tuner.engine.json_schema import study_schema

    print_json(study_schema())
