mod diagnosis;
mod money;
mod rig;
mod step_time;
