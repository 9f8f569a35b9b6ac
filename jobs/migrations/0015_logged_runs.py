import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0014_client")]

    operations = [
        migrations.CreateModel(
            name='LoggedTraining',
            fields=[
                ('run', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='logged', serialize=False, to='jobs.run')),
                ('name', models.CharField(max_length=100, unique=True)),
                ('given_name', models.CharField(max_length=100)),
                ('key', models.CharField(max_length=64, null=True, unique=True)),
                ('job', models.CharField(blank=True, db_index=True, max_length=64)),
                ('seen_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('vanished', models.BooleanField(default=False)),
                ('step', models.BigIntegerField(null=True)),
                ('series', models.JSONField(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name='LoggedAttempt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', models.CharField(max_length=64, unique=True)),
                ('started_at', models.DateTimeField()),
                ('restart', models.PositiveIntegerField(default=0)),
                ('received', models.BigIntegerField(default=0)),
                ('first_steps', models.JSONField(default=dict)),
                ('ended', models.BooleanField(default=False)),
                ('training', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='jobs.loggedtraining')),
            ],
        ),
    ]
