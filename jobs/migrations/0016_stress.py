import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0015_clusters"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="LabelKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.PositiveSmallIntegerField(unique=True)),
                ("name", models.CharField(blank=True, max_length=40)),
            ],
        ),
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
            name="label",
            field=models.CharField(blank=True, default="", max_length=40),
        ),
        migrations.AddField(
            model_name="episode",
            name="labelled_by",
            field=models.CharField(blank=True, default="", max_length=150),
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
            model_name="group",
            name="remedy_for",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="remedies", to="jobs.run"
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="perturb",
            field=models.CharField(blank=True, default="", max_length=500),
        ),
        migrations.AddIndex(
            model_name="episode",
            index=models.Index(
                fields=[
                    "run",
                    "task",
                    "outcome",
                    "stage",
                    "cause",
                    "label",
                    "perturb",
                    "sample",
                    "split",
                    "has_latents",
                    "steps",
                    "out_of_bounds",
                    "score",
                    "total_reward",
                ],
                name="episode_endings",
            ),
        ),
        migrations.AddIndex(
            model_name="episode",
            index=models.Index(
                models.F("stage"),
                models.OrderBy(models.F("run"), descending=True),
                models.F("item"),
                models.F("id"),
                name="episode_by_stage",
            ),
        ),
        migrations.AddIndex(
            model_name="episode",
            index=models.Index(
                models.F("cause"),
                models.OrderBy(models.F("run"), descending=True),
                models.F("item"),
                models.F("id"),
                name="episode_by_cause",
            ),
        ),
        migrations.AddIndex(
            model_name="episode",
            index=models.Index(
                models.F("label"),
                models.OrderBy(models.F("run"), descending=True),
                models.F("item"),
                models.F("id"),
                name="episode_by_label",
            ),
        ),
        migrations.AddIndex(
            model_name="episode",
            index=models.Index(
                models.F("perturb"),
                models.OrderBy(models.F("run"), descending=True),
                models.F("item"),
                models.F("id"),
                name="episode_by_perturb",
            ),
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
