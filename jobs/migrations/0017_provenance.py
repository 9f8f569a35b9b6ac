import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0016_uploads")]

    operations = [
        migrations.RemoveField(model_name="run", name="provenance"),
        migrations.CreateModel(
            name="Provenance",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("role", models.CharField(choices=[("client", "Client"), ("environment", "Environment"), ("recipe", "Recipe"), ("rollyard", "Rollyard")], max_length=20)),
                ("digest", models.CharField(max_length=64)),
                ("recorded_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("summary", models.JSONField()),
                ("details", models.JSONField()),
                ("run", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="provenance", to="jobs.run")),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("run", "role", "digest"), name="one_row_per_code")]},
        ),
    ]
