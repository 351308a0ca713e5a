import json

import click


@click.command("schema")
def print_schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from rnnbuild.spec.schema import get_json_schema

    click.echo(json.dumps(get_json_schema(), indent=2))
