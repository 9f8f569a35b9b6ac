from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0015_clusters"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="run",
            name="run_standing",
        ),
        migrations.AddField(
            model_name="episode",
            name="cause",
            field=models.CharField(blank=True, default="", max_length=100),
        ),
        migrations.AddField(
            model_name="episode",
            name="cause_step",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="episode",
            name="object_start",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="episode",
            name="perturb",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="episode",
            name="stage",
            field=models.CharField(blank=True, default="", max_length=60),
        ),
        migrations.AddField(
            model_name="episode",
            name="stages",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="run",
            name="perturb",
            field=models.CharField(blank=True, default="", max_length=500),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                fields=[
                    "benchmark",
                    "kind",
                    "split",
                    "archived",
                    "status",
                    "checkpoint",
                    "finished_at",
                    "perturb",
                    "id",
                ],
                name="run_standing",
            ),
        ),
    ]
