import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0014_artifacts_of_stored_homes")]

    operations = [
        migrations.DeleteModel(name="ServerLease"),
        migrations.CreateModel(
            name="ServerLease",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("address", models.CharField(max_length=300)),
                ("holder", models.CharField(max_length=200, unique=True)),
                ("connections", models.PositiveIntegerField()),
                ("heartbeat_at", models.DateTimeField()),
                (
                    "run",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="jobs.run"
                    ),
                ),
            ],
        ),
    ]
