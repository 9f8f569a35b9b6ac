from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0014_client"),
    ]

    operations = [
        migrations.AddField(
            model_name="benchmark",
            name="prompts",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="run",
            name="preset",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="worker",
            name="needed_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="pool",
            field=models.CharField(blank=True, max_length=100),
        ),
    ]
