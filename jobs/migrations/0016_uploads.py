import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import jobs.models.uploads


class Migration(migrations.Migration):
    dependencies = [("jobs", "0015_logged_runs")]

    operations = [
        migrations.CreateModel(
            name="Upload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=200)),
                ("token", models.CharField(default=jobs.models.uploads.new_token, max_length=16)),
                ("files", models.JSONField()),
                ("info", models.JSONField()),
                ("evaluations", models.JSONField()),
                ("touched_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("finished", models.BooleanField(default=False)),
                ("validations", models.JSONField(default=list)),
                ("warnings", models.JSONField(default=list)),
                ("checkpoint", models.OneToOneField(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="jobs.checkpoint")),
                ("run", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="uploads", to="jobs.run")),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("run", "key"), name="one_upload_per_key")]},
        ),
    ]
