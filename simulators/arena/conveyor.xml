<mujoco model="conveyor">
  <option timestep="0.0025" integrator="implicitfast" cone="elliptic" impratio="5"/>
  <visual>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.3 0.3 0.3" specular="0 0 0"/>
    <map znear="0.005"/>
  </visual>
  <statistic extent="1"/>
  <default>
    <default class="scenery"><geom type="box" contype="0" conaffinity="0"/></default>
    <default class="finger">
      <joint type="slide" range="0 0.05" damping="8" armature="0.2"/>
      <geom type="box" size="0.005 0.018 0.035" mass="0.05" friction="1.5" rgba="0.2 0.45 0.9 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0.3 -0.5 1.5" dir="-0.2 0.35 -1" diffuse="0.5 0.5 0.5"/>
    <camera name="front" pos="0 -0.7 0.55" xyaxes="1 0 0 0 0.57 0.82" fovy="58"/>
    <geom class="scenery" pos="0 0.5 -0.12" size="3 3 0.01" rgba="0.82 0.83 0.85 1"/>
    <geom class="scenery" pos="0 0.135 -0.045" size="2 0.012 0.055" rgba="0.6 0.62 0.65 1"/>
    <geom class="scenery" pos="0 -0.135 -0.045" size="2 0.012 0.055" rgba="0.6 0.62 0.65 1"/>
    <!-- A long, driven slab: only friction moves the block. -->
    <body name="belt" pos="0 0 -0.02">
      <joint name="belt" type="slide" axis="1 0 0"/>
      <geom type="box" size="3 0.12 0.02" mass="20" friction="0.8" rgba="0.22 0.23 0.25 1"/>
    </body>
    <body name="hand" pos="0 0 0.035" gravcomp="1">
      <joint name="x" type="slide" axis="1 0 0" range="-0.45 0.45"/>
      <joint name="y" type="slide" axis="0 1 0" range="-0.1 0.1"/>
      <joint name="z" type="slide" axis="0 0 1" range="0.003 0.25"/>
      <geom type="box" pos="0 0.02 0.045" size="0.062 0.012 0.008" mass="1" rgba="0.85 0.85 0.88 1"/>
      <geom class="scenery" pos="0 0.025 0.3" size="0.012 0.008 0.25" mass="0" rgba="0.7 0.7 0.73 1"/>
      <camera name="wrist" pos="0 -0.06 0.13" xyaxes="1 0 0 0 0.94 0.34" fovy="95"/>
      <body name="left" pos="-0.055 0 0" gravcomp="1"><joint name="left" class="finger" axis="1 0 0"/><geom class="finger"/></body>
      <body name="right" pos="0.055 0 0" gravcomp="1"><joint name="right" class="finger" axis="-1 0 0"/><geom class="finger"/></body>
    </body>
    <body name="block" pos="0 0 0.02">
      <freejoint name="block"/>
      <geom type="box" size="0.02 0.02 0.02" mass="0.08" condim="4" friction="0.8 0.02" rgba="0.95 0.3 0.1 1"/>
    </body>
  </worldbody>
  <equality><joint joint1="left" joint2="right"/></equality>
  <actuator>
    <velocity joint="x" kv="80" forcerange="-30 30"/>
    <velocity joint="y" kv="80" forcerange="-30 30"/>
    <velocity joint="z" kv="80" forcerange="-12 30"/>
    <position joint="left" kp="500" forcerange="-6 6"/>
    <velocity joint="belt" kv="600"/>
  </actuator>
</mujoco>
