import django.db.models.deletion
import django.utils.timezone
import jobs.models.requirements
import jobs.models.uploads
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0014_client"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="SlurmPool",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=100, unique=True)),
                ("place", models.PositiveIntegerField(default=0)),
                ("digest", models.CharField(blank=True, max_length=64)),
                ("partition", models.TextField(blank=True)),
                ("max_jobs", models.PositiveIntegerField(default=0)),
                ("slots", models.PositiveIntegerField(default=1)),
                ("items_per_slot", models.PositiveIntegerField(default=1)),
                ("cpus", models.PositiveIntegerField(default=1)),
                ("memory", models.TextField(blank=True)),
                ("gpus", models.PositiveIntegerField(default=0)),
                ("gpu_type", models.TextField(blank=True)),
                ("gpu_megabytes", models.PositiveIntegerField(default=0)),
                ("limit_seconds", models.PositiveIntegerField(default=0)),
                ("idle_seconds", models.PositiveIntegerField(default=0)),
                ("save_seconds", models.PositiveIntegerField(default=0)),
                ("capabilities", jobs.models.requirements.RequirementsField(default=list)),
                ("loaded_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("seen_at", models.DateTimeField(null=True)),
                ("problem", models.TextField(blank=True)),
                ("log_tail", models.TextField(blank=True)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("retry_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("silence", models.TextField(blank=True)),
                ("given_up", models.JSONField(default=dict)),
            ],
            options={
                "ordering": ("place", "pk"),
            },
        ),
        migrations.AddField(
            model_name="benchmark",
            name="prompts",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="files_hash",
            field=models.CharField(blank=True, default="", max_length=64),
        ),
        migrations.AddField(
            model_name="run",
            name="faults",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="run",
            name="gpu_basis",
            field=models.CharField(
                choices=[
                    ("unknown", "Unknown"),
                    ("estimated", "Estimated"),
                    ("measured", "Measured"),
                    ("stated", "Stated"),
                    ("overflowed", "Overflowed"),
                ],
                default="unknown",
                max_length=10,
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="gpu_key",
            field=models.CharField(blank=True, db_index=True, max_length=32),
        ),
        migrations.AddField(
            model_name="run",
            name="gpu_megabytes",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="run",
            name="gpu_memory",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="gpu_use",
            field=models.CharField(default="model", max_length=10),
        ),
        migrations.AddField(
            model_name="run",
            name="preset",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="run",
            name="renderers",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="run",
            name="reported_by",
            field=models.CharField(blank=True, default="", max_length=150),
        ),
        migrations.AddField(
            model_name="run",
            name="shares_model",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="fault",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="fault_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="gpu_problem",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="placements",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="worker",
            name="pool",
            field=models.CharField(blank=True, max_length=100),
        ),
        migrations.CreateModel(
            name="Push",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("origin", models.CharField(max_length=64, unique=True)),
                ("number", models.BigIntegerField()),
                ("policy", models.CharField(max_length=300)),
                ("finished_at", models.DateTimeField()),
                (
                    "run",
                    models.OneToOneField(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="push", to="jobs.run"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="PushUpload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("origin", models.CharField(max_length=64)),
                ("bytes", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("token", models.CharField(default=jobs.models.uploads.new_token, max_length=16)),
                ("run_number", models.BigIntegerField(null=True)),
                ("touched_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("finished", models.BooleanField(default=False)),
                ("outcome", models.CharField(blank=True, max_length=10)),
                ("refusal", models.TextField(blank=True)),
                (
                    "owner",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="SlurmJob",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("pool_digest", models.CharField(blank=True, max_length=64)),
                ("name", models.CharField(max_length=200, unique=True)),
                ("slurm_id", models.CharField(blank=True, max_length=30)),
                ("state", models.CharField(default="PENDING", max_length=30)),
                ("reason", models.TextField(blank=True)),
                ("node", models.TextField(blank=True)),
                ("run_ids", models.JSONField(default=list)),
                ("submitted_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("needed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                ("joined_at", models.DateTimeField(null=True)),
                ("left_in_order", models.BooleanField(default=False)),
                ("declined", models.JSONField(default=dict)),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="jobs", to="jobs.slurmpool"
                    ),
                ),
            ],
            options={
                "ordering": ("pk",),
            },
        ),
        migrations.CreateModel(
            name="DeviceUse",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("worker", models.CharField(max_length=200)),
                ("gpu", models.CharField(blank=True, max_length=100)),
                ("name", models.CharField(max_length=200)),
                ("renderer", models.TextField(blank=True)),
                ("peak_megabytes", models.PositiveIntegerField(null=True)),
                ("model_megabytes", models.PositiveIntegerField(null=True)),
                ("readings", models.PositiveIntegerField(default=0)),
                ("utilisation_sum", models.BigIntegerField(default=0)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="devices", to="jobs.run"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("run", "worker", "gpu"), name="one_use_per_device")],
            },
        ),
    ]
