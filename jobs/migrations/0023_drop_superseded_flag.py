from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0022_successors_of_stored_runs")]

    operations = [
        migrations.RemoveIndex(model_name="run", name="run_standing"),
        migrations.RemoveField(model_name="run", name="superseded"),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                fields=["benchmark", "kind", "split", "archived", "status", "checkpoint", "finished_at", "id"],
                name="run_standing",
            ),
        ),
    ]
